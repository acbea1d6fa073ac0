"""From a prior and data to a posterior `Process`, by one of several `Method`s."""
