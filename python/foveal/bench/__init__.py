"""Times Foveal beside its peers. `foveal bench` is the interface; these modules may change."""
