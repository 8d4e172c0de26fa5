"""Each kind of dropout that we know, written out so that its noise can be supplied."""
