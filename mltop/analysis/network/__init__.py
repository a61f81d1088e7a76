"""Links, connections and the traffic of jobs."""
