// Search what a page holds, where no kernel can search the whole log. A page lacks some text and
// knows no token's place in a block, so it gives a lower bound and no token.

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
      const { text, hash = "" } = facts[`${scene.branchNumbers[branch.number]}:${block}`] ?? {};
      // A block's label has lost the spaces at its ends, so it cannot be joined to its neighbours.
      const joined = (text === undefined ? texts[at] : tail + text).toLowerCase();
      if (joined.includes(wanted) || (wanted.length >= 8 && hash.startsWith(wanted))) place = { branch: branch.number, block };
      tail = text === undefined ? "" : joined.slice(-wanted.length);
    }
    places.set(branch, place);
    tails.set(branch, texts.length === branch.end - branch.start ? tail : "");
  }
  return places;
}

export function searchHeld(text, scene, facts) {
  const places = placesOf(text.toLowerCase(), scene, facts);
  const requests = scene.steps.flatMap(({ id, branch }, index) => {
    const place = places.get(scene.branches[branch]);
    return place || id.includes(text.trim()) ? [{ ...place, id, request: scene.requestNumbers[index] }] : [];
  });
  const blocks = [...new Set(places.values())].filter(Boolean).map((place) => ({ ...place, id: `block ${place.block}` }));
  const matches = scene.steps.length ? requests : blocks;
  return { total: matches.length, matches, requests: requests.map(({ request }) => request), isPartial: true };
}
