description: The green-apple network on each variety and on both. Needs a variety column in tags.csv.
common: {experiment: green_apple}
arms:
  both: {}
  Morris: {dataset.where: variety=morris}
  Red Fuji: {dataset.where: variety=red_fuji}
