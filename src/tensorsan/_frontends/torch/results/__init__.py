"""Records a PyTorch program for `compare`: a sketch of each result, and a shadow in a wider format."""
