"""What the processes need of the machine and of each other."""
