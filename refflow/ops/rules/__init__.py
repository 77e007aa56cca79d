"""The rules that ops share, each in one place: of dims, of layouts, of operands and of windows."""
