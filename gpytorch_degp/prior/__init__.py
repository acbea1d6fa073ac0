"""What a model believes before it sees the data: units, mean, kernel, warps and noise."""
