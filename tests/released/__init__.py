"""What released versions stored. These pickles are never made again."""
