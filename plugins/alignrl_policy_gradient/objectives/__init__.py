"""Policy objectives, one in each file. Throughout, ρ = π / π_old."""
