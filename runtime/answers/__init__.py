"""What a caller asks for and gets back: options, estimates and labels."""
