"""What is shown, whatever draws it: tables, columns, labels and lines of styled text."""
