"""The cocotb test. Its three files are copied beside each design, and import nothing of bittrue."""
