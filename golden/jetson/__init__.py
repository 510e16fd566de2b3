"""What goes to a Jetson, and the readers of what comes back."""
