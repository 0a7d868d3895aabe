"""Images, cases and regions in patient space. This file imports nothing, so that rules need only numpy."""
