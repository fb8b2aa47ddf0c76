"""What is known or predicted of the hardware: speeds, caches, loads, and from those each device's timeline."""
