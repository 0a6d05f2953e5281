// The light and dark themes. The page follows the system until the user chooses one.

const { document, matchMedia } = globalThis;

/** Wires up the theme button, and calls `onChange` after each change of theme. */
export function followTheme(onChange) {
  const button = document.getElementById("theme");
  const systemDark = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const theme = localStorage.getItem("dsv-theme") ?? (systemDark.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    button.textContent = theme === "dark" ? "Light" : "Dark";
    button.setAttribute("aria-label", `${button.textContent} theme`);
    onChange();
  };
  button.addEventListener("click", () => {
    localStorage.setItem("dsv-theme", button.textContent.toLowerCase());
    apply();
  });
  systemDark.addEventListener("change", apply);
  apply();
}
