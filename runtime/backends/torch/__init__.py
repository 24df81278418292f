"""The torch back end at run time. It also runs every back end's matrix stages."""
