"""The cocotb test. Its two files are copied beside each design, and import nothing of bittrue."""
