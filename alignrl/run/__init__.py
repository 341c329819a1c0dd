"""A run's folder, its checkpoints, and the components that it has set up."""
