"""What the commands do. Import each module by name: several need the `medical` extra."""
