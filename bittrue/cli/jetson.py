"""The commands for runs on a Jetson."""
