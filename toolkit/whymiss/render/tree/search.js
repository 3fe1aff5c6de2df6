// Search what a page holds, where no kernel can search the whole log.

/** The block at which a phrase or a hash first ends in each branch, or in one above it. */
function placesOf(wanted, scene, facts) {
  const places = new Map();
  const tails = new Map();
  for (const branch of scene.branches) {
    const parent = scene.branches[branch.parent];
    let [place, tail] = [places.get(parent), tails.get(parent) ?? ""];
    const texts = scene.texts[branch.number] ?? [];
    for (let at = 0; at < texts.length && !place; at += 1) {
      const block = branch.start + at;
      const { text = texts[at], hash = "" } = facts[`${scene.branchNumbers[branch.number]}:${block}`] ?? {};
      const joined = tail + text.toLowerCase();
      if (joined.includes(wanted) || (wanted.length >= 8 && hash.startsWith(wanted))) place = { branch: branch.number, block };
      tail = joined.slice(-wanted.length);
    }
    places.set(branch, place);
    tails.set(branch, texts.length === branch.end - branch.start ? tail : "");
  }
  return places;
}

export function searchHeld(text, scene, facts) {
  const places = placesOf(text.toLowerCase(), scene, facts);
  const at = (place) => ({ ...place, token: place ? place.block * scene.blockSize : -1 });
  const requests = scene.steps.flatMap(({ id, branch }, index) => {
    const place = places.get(scene.branches[branch]);
    return place || id.includes(text.trim()) ? [{ ...at(place), id, request: scene.requestNumbers[index] }] : [];
  });
  const blocks = [...new Set(places.values())].filter(Boolean).map((place) => ({ ...at(place), id: `block ${place.block}` }));
  const matches = scene.steps.length ? requests : blocks;
  return { total: matches.length, matches, limit: "Only the requests and blocks that this page holds were searched." };
}
