"""The parts of `gpu_traffic.py`: the steps, and a counter for each framework."""
