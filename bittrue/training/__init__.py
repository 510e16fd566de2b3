"""Training with PyTorch, which the `train` extra installs."""
