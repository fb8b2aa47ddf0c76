"""/v1/audio: sound to text, and text to sound."""
