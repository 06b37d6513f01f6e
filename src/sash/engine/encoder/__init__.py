"""What the library, the server and the commands need to run an encoder."""
