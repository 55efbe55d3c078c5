"""What a mask is to a kernel: its rule, its explicit pattern, and the tiles that cover them."""
