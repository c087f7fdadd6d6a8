"""`auto` beside every peer, on trained networks of many kinds."""
