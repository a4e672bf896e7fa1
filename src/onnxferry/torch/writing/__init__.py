"""From a flat program to the files of the folder."""
