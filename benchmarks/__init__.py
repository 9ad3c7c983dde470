"""Races of the fused ops and models against plain and best PyTorch. `suite.Suite` runs them."""
