"""What a job needs on its nodes before it starts: its files, its command and its checkpoint."""
