"""What lies between two of a Transformer's matrix products: bias, dropout, residual, layer norm and cast."""
