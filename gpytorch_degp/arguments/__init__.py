"""What users pass, as checked tensors, with their labels matched."""
