"""Other papers' heads, which TOAN is compared with. `create_model` knows each by its name."""
