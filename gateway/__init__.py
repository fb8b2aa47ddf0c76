"""Pacelane. The modules are internal; the public interface is HTTP, the command line and the files."""
