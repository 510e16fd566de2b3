"""The commands that make convolutions cheaper, and build the network to try that on."""
