"""What runs on the machine with the GPU. It needs only numpy, and uses PyTorch if that is there."""
