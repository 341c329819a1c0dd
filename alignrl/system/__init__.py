"""The machine and the process: errors, files, the terminal, devices and signals. It knows nothing of RL."""
