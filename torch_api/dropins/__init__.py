"""Other libraries' calls, served by xkern."""
