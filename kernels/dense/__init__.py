"""What a dense tower does on one device. The planner measures it, and the sharders run it."""
