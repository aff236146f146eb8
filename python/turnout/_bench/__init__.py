"""What `turnout bench` measures, and how."""
