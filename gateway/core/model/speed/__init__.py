"""What is learned about the speed of a lane: `sampler` measures, and `profile` and `curve` keep the results."""
