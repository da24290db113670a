"""The loss of each row and its gradients. Read reference.py first: Triton and C++ use its names."""
