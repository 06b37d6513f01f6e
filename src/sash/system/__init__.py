"""What the operating system and the installation offer this process."""
