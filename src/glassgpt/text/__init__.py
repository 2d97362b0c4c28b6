"""From files and pipes to texts and rows, by one set of rules for every command."""
