"""One offline HTML page for a run or a sweep, and the parts that any such page is made of."""
