// node import_profile.cjs BUNDLE FILE: what speedscope's own importer makes of FILE.
// Its package has only the bundled app, so this stops that before it draws, and takes the importer from it.
const fs = require("fs");
const [bundle, file] = process.argv.slice(2);
const source = fs.readFileSync(bundle, "utf8");
const loading = /var \w+=(Promise\.resolve\(\)\.then\(\(\)=>\(\w+\(\),\w+\)\));/.exec(source);
const warnings = [];
const quiet = { log() {}, warn: (text) => warnings.push(text), error: (text) => warnings.push(text) };
const nothing = new Proxy(function () {}, {
  get: (_, key) => (key === Symbol.toPrimitive ? () => "" : nothing),
  apply: () => nothing,
});
const start = source.slice(0, loading.index).replace("(()=>{", "return(()=>{");
const app = new Function("console", "window", "document", "matchMedia", `${start}return ${loading[1]}})()`);

app(quiet, nothing, nothing, nothing).then(async (importer) => {
  const bytes = new Uint8Array(fs.readFileSync(file));
  const group = await importer.importProfilesFromArrayBuffer(file, bytes.buffer);
  const profiles = group.profiles.map((profile) => {
    const roots = profile.getGroupedCalltreeRoot().children;
    const share = (node) => (100 * node.getTotalWeight()) / profile.getTotalNonIdleWeight();
    return { name: profile.getName(), shares: Object.fromEntries(roots.map((node) => [node.frame.name, share(node)])) };
  });
  console.log(JSON.stringify({ profiles, warnings }));
});
