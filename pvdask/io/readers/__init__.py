"""Files as users have them, turned into stores."""
