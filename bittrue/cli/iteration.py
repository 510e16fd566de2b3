"""The command that explores the Chebyshev pipeline."""
