"""What any layer needs of the operating system: files, threads and time."""
