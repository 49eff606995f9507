"""From the arguments of a public function to a back end, or to the fallback."""
