"""What `alignrl check` asks of values, advantages, objectives and algorithms."""
