"""The ops of `nn.ConvBlock` and of the batch norms, which are not public."""
