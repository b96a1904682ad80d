"""From what `train` is given to labelled cubes, split and checked."""
